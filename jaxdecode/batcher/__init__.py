"""The serving loop: requests join and leave between compiled steps."""
