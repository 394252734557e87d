// Five small computations for a bare RV32I core, each of which checks its own result.
// The program writes the number of failed checks to RESULT, and the testbench then stops.
#include <stdint.h>

#define RESULT (*(volatile uint32_t *)0x10000000)
#define TASK __attribute__((noipa)) static int  // The compiler must not work out the answers.

static uint32_t rotate(uint32_t word, int bits) { return word << bits | word >> (32 - bits); }

static inline void quarter_round(uint32_t *x, int a, int b, int c, int d) {
  x[a] += x[b], x[d] = rotate(x[d] ^ x[a], 16);
  x[c] += x[d], x[b] = rotate(x[b] ^ x[c], 12);
  x[a] += x[b], x[d] = rotate(x[d] ^ x[a], 8);
  x[c] += x[d], x[b] = rotate(x[b] ^ x[c], 7);
}

// One block of ChaCha20, with the key, the nonce and the answer of RFC 8439's test vector.
TASK chacha20(uint32_t counter) {
  uint32_t start[16], x[16];
  start[0] = 0x61707865, start[1] = 0x3320646e, start[2] = 0x79622d32, start[3] = 0x6b206574;
  for (int i = 0; i < 8; i++) start[4 + i] = 0x03020100 + 0x04040404 * i;
  start[12] = counter, start[13] = 0x09000000, start[14] = 0x4a000000, start[15] = 0;
  for (int i = 0; i < 16; i++) x[i] = start[i];
  for (int round = 0; round < 10; round++) {
    quarter_round(x, 0, 4, 8, 12), quarter_round(x, 1, 5, 9, 13);
    quarter_round(x, 2, 6, 10, 14), quarter_round(x, 3, 7, 11, 15);
    quarter_round(x, 0, 5, 10, 15), quarter_round(x, 1, 6, 11, 12);
    quarter_round(x, 2, 7, 8, 13), quarter_round(x, 3, 4, 9, 14);
  }
  return x[0] + start[0] == 0xe4e7f110 && x[15] + start[15] == 0x4e3c50a2;
}

TASK crc32(const char *text, uint32_t expected) {
  uint32_t crc = ~0u;
  for (; *text; text++) {
    crc ^= (uint8_t)*text;
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (0xedb88320 & -(crc & 1));
  }
  return ~crc == expected;
}

TASK sieve(int limit, int expected) {
  static uint8_t composite[256];
  int primes = 0;
  for (int n = 2; n < limit; n++) {
    if (composite[n]) continue;
    primes++;
    for (int multiple = n + n; multiple < limit; multiple += n) composite[multiple] = 1;
  }
  return primes == expected;
}

TASK insertion_sort(uint32_t seed, int count) {
  static int16_t numbers[32];
  int32_t sum = 0;
  for (int i = 0, j; i < count; i++) {
    seed ^= seed << 13, seed ^= seed >> 17, seed ^= seed << 5;
    int16_t number = seed;
    for (j = i; j > 0 && numbers[j - 1] > number; j--) numbers[j] = numbers[j - 1];
    numbers[j] = number, sum += number;
  }
  for (int i = 0; i < count; i++) {
    if (i && numbers[i - 1] > numbers[i]) return 0;
    sum -= numbers[i];
  }
  return sum == 0;
}

// The core has no multiplier, so these are calls of the compiler's library.
TASK division(int32_t dividend, int32_t divisor) {
  for (; divisor; dividend = ~dividend >> 1, divisor >>= 2) {
    volatile int32_t quotient = dividend / divisor, remainder = dividend % divisor;
    if (quotient * divisor + remainder != dividend) return 0;
  }
  return 1;
}

void run(void) {
  RESULT = !chacha20(1) + !crc32("123456789", 0xcbf43926) + !sieve(200, 46) +
           !insertion_sort(1, 24) + !division(2000000011, 40503);
}

__asm__(".section .text.startup\n.globl _start\n_start: li sp, 0x4000\ncall run\n1: j 1b\n.text");
