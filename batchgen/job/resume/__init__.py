"""What lets a job go on after a crash, and never mixes two jobs' results."""
