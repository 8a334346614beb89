"""Many runs as one vmapped program."""
