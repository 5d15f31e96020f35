"""The serving loop: requests join and leave between the steps of one compiled program."""
