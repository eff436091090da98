"""What each kind of plan does, a file or folder for each."""
