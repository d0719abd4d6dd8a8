"""What the user has chosen. Only this package touches the environment."""
