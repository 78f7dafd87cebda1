"""A Raspberry Pi's user space under qemu, with the real ARM wheels. Its times mean nothing."""
