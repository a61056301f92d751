"""What people read: progress, terminal tables and the HTML page."""
