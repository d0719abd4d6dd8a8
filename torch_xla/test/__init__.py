"""What upstream's example scripts import."""
