// Finds the kernel compiler, and sends MIOpen's compile commands to it.
#include "hipsim.h"

#include <dlfcn.h>
#include <limits.h>
#include <sys/stat.h>

static char path[PATH_MAX];

__attribute__((constructor)) static void locate_compiler(void) {
  Dl_info library;
  dladdr(locate_compiler, &library);
  int folder_length = strrchr(library.dli_fname, '/') - library.dli_fname;
  snprintf(path, sizeof path, "%.*s/../libexec/hipsim-compile", folder_length, library.dli_fname);
}

const char *compiler_path(void) { return path; }

char *read_file(const char *name, size_t *size) {
  FILE *file = fopen(name, "rbe");
  if (!file) return NULL;
  struct stat status;
  fstat(fileno(file), &status);
  char *bytes = new_record(status.st_size + 1);
  *size = fread(bytes, 1, status.st_size, file);
  fclose(file);
  return bytes;
}

// MIOpen's popen, renamed by install/elf.py. It runs "cd FOLDER; /PATH/clang-N ARGUMENTS".
FILE *Popen(const char *command, const char *mode) {
  const char *clang = strstr(strchrnul(command, ';'), "/clang");
  if (!clang) return popen(command, mode);
  while (clang[-1] != ' ' && clang[-1] != ';') clang--;

  char *redirected;
  size_t length;
  FILE *text = open_memstream(&redirected, &length);
  fprintf(text, "%.*s'", (int)(clang - command), command);
  for (const char *letter = path; *letter; letter++) {
    if (*letter == '\'') fputs("'\\''", text);
    else fputc(*letter, text);
  }
  fprintf(text, "' miopen%s", strchrnul(clang, ' '));
  fclose(text);
  FILE *pipe = popen(redirected, mode);
  free(redirected);
  return pipe;
}
