"""Readers of users' files, which the built-in tasks share. Bad input is an InputError that says where."""
