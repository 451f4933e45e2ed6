"""Object stores and web servers, as stores of keys and values or as single files."""
