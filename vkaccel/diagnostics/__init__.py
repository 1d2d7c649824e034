"""Checks and measurements that run on the user's own device."""
