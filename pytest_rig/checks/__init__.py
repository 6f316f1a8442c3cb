"""What is checked, one folder a subject. A check sends traffic to a server and returns a `Result`."""
