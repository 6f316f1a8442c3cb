"""What the commands do besides running tests: importing launch files, tuning and bisecting."""
