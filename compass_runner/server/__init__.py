"""The server: two doors, a router to the runners, and what clients can ask of them."""
