// Lets a processor with AVX2 run the two dot products of AVX-VNNI, by catching them as illegal
// instructions. Link it into the program that runs the kernel. It is for x86-64 Linux.
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { VPDPBUSD = 0x50, VPDPWSSDS = 0x53, STATE_BITS = 512, UPPER_HALVES = 576 };
typedef union {
  uint8_t u8[32];
  int8_t s8[32];
  int16_t s16[16];
  uint32_t u32[8];
} Vector;

static const int GENERAL[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};

static Vector get(mcontext_t *state, int number) {
  Vector vector;
  memcpy(vector.u8, &state->fpregs->_xmm[number], 16);
  memcpy(vector.u8 + 16, (char *)state->fpregs + UPPER_HALVES + 16 * number, 16);
  return vector;
}

static void emulate(int signal, siginfo_t *info, void *context) {
  mcontext_t *state = &((ucontext_t *)context)->uc_mcontext;
  const uint8_t *code = (uint8_t *)state->gregs[REG_RIP], *next = code + 5;
  int is_known = code[3] == VPDPBUSD || code[3] == VPDPWSSDS;
  if (code[0] != 0xC4 || (code[1] & 31) != 2 || (code[2] & 7) != 5 || !is_known) abort();
  // The prefix holds the inverse of each register number's top bit.
  int top = ~code[1], mode = code[4] >> 6, base = code[4] & 7;
  int sums = (code[4] >> 3 & 7) | (top >> 4 & 8);
  Vector total = get(state, sums), a = get(state, ~code[2] >> 3 & 15), b;
  if (mode == 3) {
    b = get(state, base | (top >> 2 & 8));
  } else {
    intptr_t address = 0;
    int has_index = base == 4;
    if (has_index) {
      int index = (*next >> 3 & 7) | (top >> 3 & 8);
      if (index != 4) address = state->gregs[GENERAL[index]] << (*next >> 6);
      base = *next++ & 7;
    }
    int has_no_base = mode == 0 && base == 5;
    if (!has_no_base) address += state->gregs[GENERAL[base | (top >> 2 & 8)]];
    if (mode == 1) address += (int8_t)*next++;
    if (mode == 2 || has_no_base) address += *(int32_t *)next, next += 4;
    if (has_no_base && !has_index) address += (intptr_t)next;
    memcpy(&b, (void *)address, sizeof b);
  }
  // A sum that would saturate wraps here, which is as wrong and is noticed as well.
  for (int i = 0; i < 32; i++) {
    if (code[3] == VPDPBUSD) total.u32[i / 4] += a.u8[i] * b.s8[i];
    else if (i < 16) total.u32[i / 2] += a.s16[i] * b.s16[i];
  }
  memcpy(&state->fpregs->_xmm[sums], total.u8, 16);
  memcpy((char *)state->fpregs + UPPER_HALVES + 16 * sums, total.u8 + 16, 16);
  *((char *)state->fpregs + STATE_BITS) |= 6;  // both halves are now in use
  state->gregs[REG_RIP] = (greg_t)next;
}

__attribute__((constructor)) static void install(void) {
  sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
}
