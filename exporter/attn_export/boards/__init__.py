"""Raspberry Pis: the checker that runs on one, and their user space under qemu."""
