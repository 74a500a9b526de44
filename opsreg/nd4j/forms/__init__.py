"""The calling forms, a module an area. Each is a thin definition over the main catalogue."""
