#include "loader.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "imports.h"

#if defined(__x86_64__)
enum { MACHINE = EM_X86_64, RELATIVE = R_X86_64_RELATIVE, ABSOLUTE = R_X86_64_64 };
enum { GLOBAL_DATA = R_X86_64_GLOB_DAT, JUMP_SLOT = R_X86_64_JUMP_SLOT };
#elif defined(__aarch64__)
enum { MACHINE = EM_AARCH64, RELATIVE = R_AARCH64_RELATIVE, ABSOLUTE = R_AARCH64_ABS64 };
enum { GLOBAL_DATA = R_AARCH64_GLOB_DAT, JUMP_SLOT = R_AARCH64_JUMP_SLOT };
#else
#error "this architecture has no relocation types listed"
#endif

static bool refuse(const char *reason, const char *detail) {
    dprintf(STDERR_FILENO, "cannot load the program: %s%s\n", reason, detail);
    return false;
}

static bool relocate(const Image *image, uint64_t table, uint64_t table_size) {
    const Elf64_Rela *entries = (const Elf64_Rela *)(image->base + table);
    for (size_t index = 0; index < table_size / sizeof *entries; index++) {
        const Elf64_Rela *entry = &entries[index];
        uint32_t type = ELF64_R_TYPE(entry->r_info);
        uintptr_t value = (uintptr_t)image->base;
        if (type == ABSOLUTE || type == GLOBAL_DATA || type == JUMP_SLOT) {
            const Elf64_Sym *symbol = &image->symbols[ELF64_R_SYM(entry->r_info)];
            const char *name = image->names + symbol->st_name;
            value = symbol->st_shndx == SHN_UNDEF ? import_address(name) : value + symbol->st_value;
            if (!value && ELF64_ST_BIND(symbol->st_info) != STB_WEAK) return refuse("the runner has no ", name);
        } else if (type != RELATIVE) {
            return refuse("it has an unknown kind of relocation", "");
        }
        value += (uintptr_t)entry->r_addend;
        memcpy(image->base + entry->r_offset, &value, sizeof value);
    }
    return true;
}

static bool link_image(Image *image, const Elf64_Dyn *dynamic) {
    uint64_t values[DT_JMPREL + 1] = {0};
    for (; dynamic->d_tag != DT_NULL; dynamic++)
        if ((uint64_t)dynamic->d_tag <= DT_JMPREL) values[dynamic->d_tag] = dynamic->d_un.d_val;
    if (!values[DT_HASH]) return refuse("it has no System V symbol table", "");
    image->symbols = (const Elf64_Sym *)(image->base + values[DT_SYMTAB]);
    image->names = image->base + values[DT_STRTAB];
    image->symbol_count = ((const uint32_t *)(image->base + values[DT_HASH]))[1];
    return relocate(image, values[DT_RELA], values[DT_RELASZ]) && relocate(image, values[DT_JMPREL], values[DT_PLTRELSZ]);
}

bool image_load(Image *image, const void *file, size_t size) {
    const Elf64_Ehdr *header = file;
    if (size < sizeof *header || memcmp(header->e_ident, ELFMAG, SELFMAG)) return refuse("it is not an ELF file", "");
    if (header->e_machine != MACHINE) return refuse("it is for another architecture", "");
    if (header->e_phoff > size || header->e_phnum > (size - header->e_phoff) / sizeof(Elf64_Phdr))
        return refuse("it is cut off", "");
    const Elf64_Phdr *first = (const Elf64_Phdr *)((const char *)file + header->e_phoff), *end = first + header->e_phnum;

    uint64_t extent = 0, dynamic = 0;
    for (const Elf64_Phdr *segment = first; segment < end; segment++) {
        if (segment->p_offset > size || segment->p_filesz > size - segment->p_offset) return refuse("it is cut off", "");
        if (segment->p_type == PT_DYNAMIC) dynamic = segment->p_vaddr;
        if (segment->p_vaddr + segment->p_memsz > extent) extent = segment->p_vaddr + segment->p_memsz;
    }
    if (!dynamic) return refuse("it is not a shared object", "");
    image->base = mmap(NULL, extent, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (image->base == MAP_FAILED) return refuse("the device is out of memory", "");
    for (const Elf64_Phdr *segment = first; segment < end; segment++)
        if (segment->p_type == PT_LOAD)
            memcpy(image->base + segment->p_vaddr, (const char *)file + segment->p_offset, segment->p_filesz);
    if (!link_image(image, (const Elf64_Dyn *)(image->base + dynamic))) return false;

    /* Linux synchronises the instruction cache when a fresh page first becomes executable. */
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    for (const Elf64_Phdr *segment = first; segment < end; segment++) {
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X)) continue;
        uint64_t start = segment->p_vaddr / page * page;
        if (mprotect(image->base + start, segment->p_vaddr + segment->p_memsz - start, PROT_READ | PROT_EXEC))
            return refuse("the system forbids executable memory", "");
    }
    return true;
}

void *image_symbol(const Image *image, const char *name) {
    for (uint32_t index = 1; index < image->symbol_count; index++) {
        const Elf64_Sym *symbol = &image->symbols[index];
        if (symbol->st_shndx != SHN_UNDEF && !strcmp(image->names + symbol->st_name, name))
            return image->base + symbol->st_value;
    }
    return NULL;
}
