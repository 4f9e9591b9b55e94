// For cortex_m.py. It prints the bytes of arena in use, and then the class of each picture in pictures.bin.
// With WITHOUT_MODEL it is only the C library around that, whose size is subtracted.

#include <stdint.h>
#include <stdio.h>

#ifndef WITHOUT_MODEL
#include "example.cpp"
#endif

extern "C" void _start();

static void reset() {
  *(volatile uint32_t *)0xE000ED88 |= 0xF << 20;  // turns the floating-point unit on
  _start();
}

// The top of the stack, and where to begin.
extern "C" __attribute__((section(".vectors"))) void *const vectors[] = {(void *)0x20400000, (void *)reset};

int main() {
  FILE *file = fopen("pictures.bin", "rb");
#ifdef WITHOUT_MODEL
  char byte;
  printf("%d\n", (int)fread(&byte, 1, 1, file));
#else
  uint8_t *picture = model_begin();
  if (!picture) return 1;
  printf("%d\n", (int)interpreter->arena_used_bytes());
  float results[MODEL_OUTPUTS];
  while (fread(picture, interpreter->input(0)->bytes, 1, file)) printf("%d\n", model_run(results));
#endif
}
