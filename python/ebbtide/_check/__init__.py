"""The checks of `ebbtide check`, which run on the user's own device."""
