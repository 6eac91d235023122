"""Everything that turns the client's values into text for people or JSON for programs."""
