# A real package, or the one named `tests` that tosa-tools installs would hide this folder.
