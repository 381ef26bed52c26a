// What Debian's binaries import besides HIP and rocBLAS. See install/elf.py.
//
// _GNU_SOURCE must stay undefined here, or a new glibc would turn strtol into __isoc23_strtol.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

// From glibc 2.38. They differ from the old functions only in accepting a 0b prefix.

#define C23_PARSER(T, name) \
  T __isoc23_##name(const char *text, char **end, int base) { return name(text, end, base); }

C23_PARSER(long, strtol)
C23_PARSER(long long, strtoll)
C23_PARSER(unsigned long, strtoul)
C23_PARSER(unsigned long long, strtoull)

int __isoc23_sscanf(const char *text, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  int count = vsscanf(text, format, arguments);
  va_end(arguments);
  return count;
}

// From libstdc++ 13, which sets std::cout up itself. Older ones leave that to their users.

void _ZSt21ios_base_library_initv(void) {}

void construct_ios_base_init(void *object) __asm__("_ZNSt8ios_base4InitC1Ev");

__attribute__((constructor)) static void set_up_standard_streams(void) {
  static char object;
  construct_ios_base_init(&object);
}

// basic_string::_M_replace_cold replaces a part of a string by text from within the same string.
static void replace_overlapping(char *part, size_t old_size, const char *text, size_t new_size,
                                size_t tail_size) {
  char *copy = malloc(new_size + 1);
  memcpy(copy, text, new_size);
  memmove(part + new_size, part + old_size, tail_size);
  memcpy(part, copy, new_size);
  free(copy);
}

#define REPLACE_COLD(T, symbol)                                                                  \
  void symbol(void *string, void *part, size_t old_length, const void *text, size_t new_length,  \
              size_t tail_length) {                                                              \
    replace_overlapping(part, old_length * sizeof(T), text, new_length * sizeof(T),              \
                        tail_length * sizeof(T));                                                \
  }

REPLACE_COLD(char, _ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE15_M_replace_coldEPcmPKcmm)
REPLACE_COLD(wchar_t,
             _ZNSt7__cxx1112basic_stringIwSt11char_traitsIwESaIwEE15_M_replace_coldEPwmPKwmm)

// Profiler marks.

int roctxRangePushA(const char *name) { return 0; }

int roctxRangePop(void) { return 0; }

// Functions that must exist for the binaries to load, but that nothing simulated calls.

#define NOT_SIMULATED(name)                                  \
  void name(void) {                                          \
    fputs("hipsim: " #name " is not simulated\n", stderr);   \
    abort();                                                 \
  }

NOT_SIMULATED(rocblas_gemm_ex3)
NOT_SIMULATED(rocblas_gemm_strided_batched_ex3)
NOT_SIMULATED(rocrand_create_generator)
NOT_SIMULATED(rocrand_destroy_generator)
NOT_SIMULATED(rocrand_generate_uniform)
NOT_SIMULATED(rocrand_generate_uniform_double)
NOT_SIMULATED(rocrand_generate_uniform_half)
NOT_SIMULATED(rocrand_set_offset)
NOT_SIMULATED(rocrand_set_ordering)
NOT_SIMULATED(rocrand_set_seed)
