"""Plain equivalents of the operators and layers that a format lacks, or that its converter gets wrong."""
