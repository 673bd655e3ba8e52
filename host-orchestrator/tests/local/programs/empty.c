/* The least that links: as a library, or as a program for an architecture without a C library here. */
void _start(void) {}
