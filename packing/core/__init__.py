"""What every other folder uses: tokens and their columns, errors, messages and seeds."""
