"""Names that are kept for programs and files from elsewhere."""
