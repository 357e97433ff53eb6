// Embeds the compiled kernels in the library, as the hidden symbol unisono_fatbin.
asm(".pushsection .rodata\n"
    ".balign 16\n"
    ".globl unisono_fatbin\n"
    ".hidden unisono_fatbin\n"
    "unisono_fatbin:\n"
    ".incbin \"" UNISONO_FATBIN
    "\"\n"
    ".popsection\n");
