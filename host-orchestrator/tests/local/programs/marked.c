// Defines the function SYMBOL and holds the string TEXT, as a runtime or a FIPS module does.
#include <stdio.h>

int SYMBOL(void) { return puts("before") + puts(TEXT); }

int main(void) { return SYMBOL() < 0; }
