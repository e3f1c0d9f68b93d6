"""Results as tables, files and a page. Nothing here affects a result."""
