"""Takes plans through to verified, merged work. Import the modules you need."""
