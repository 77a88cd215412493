/* Prints the seconds that one causal call takes from C, on arrays in Julia's default order.
 *
 *   attention FEATURES HEADS TOKENS BATCH THREADS < q, k and v as float32 */
#include <attentile/attentile.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void require(int holds, const char* message) {
  if (holds) return;
  fprintf(stderr, "%s\n", message);
  exit(EXIT_FAILURE);
}

int main(int count, char** words) {
  require(count == 6, "expected five numbers");
  int64_t numbers[5];
  for (int each = 0; each < 5; ++each) numbers[each] = strtoll(words[each + 1], NULL, 10);
  const int64_t features = numbers[0], heads = numbers[1], tokens = numbers[2], batch = numbers[3];
  const size_t elements = (size_t)(features * heads * tokens * batch);
  float* const memory = malloc(4 * elements * sizeof(float));
  require(memory != NULL && fread(memory, sizeof(float), 3 * elements, stdin) == 3 * elements,
          "could not read q, k and v");

  attentile_attention_args args = {.size = sizeof args, .causal = 1};
  attentile_tensor* const tensors[] = {&args.q, &args.k, &args.v, &args.out};
  for (size_t each = 0; each < 4; ++each) {
    *tensors[each] =
        (attentile_tensor){.data = memory + each * elements,
                           .dtype = ATTENTILE_FLOAT32,
                           .rank = 4,
                           .shape = {batch, heads, tokens, features},
                           .strides = {tokens * heads * features, features, heads * features, 1}};
  }
  const attentile_context context = {.size = sizeof context, .threads = numbers[4]};

  double seconds = 0;
  for (int call = 0; call < 2; ++call) { /* the first starts the threads */
    const double start = now();
    const attentile_status status = attentile_attention(&args, &context);
    seconds = now() - start;
    require(status == ATTENTILE_OK, attentile_last_error());
  }
  printf("%.9f\n", seconds);
  free(memory);
  return 0;
}
