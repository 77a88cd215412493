/* Causal attention with grouped heads from C99, on the CPU.
 *
 *   cc -std=c99 attention.c $(pkg-config --cflags --libs attentile) -lm */
#include <attentile/attentile.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 128, QUERY_HEADS = 8, KEY_HEADS = 2, FEATURES = 64 };

/* Token-major, as a projection leaves them. */
static float q[TOKENS][QUERY_HEADS][FEATURES];
static float k[TOKENS][KEY_HEADS][FEATURES], v[TOKENS][KEY_HEADS][FEATURES];

/* The library wants the axes as [heads, tokens, features]; strides say where they really are. */
static attentile_tensor token_major(void* data, int64_t heads) {
  const attentile_tensor view = {.data = data,
                                 .dtype = ATTENTILE_FLOAT32,
                                 .rank = 3,
                                 .shape = {heads, TOKENS, FEATURES},
                                 .strides = {FEATURES, heads * FEATURES, 1}};
  return view;
}

static void check(attentile_status status) {
  if (status == ATTENTILE_OK) return;
  fprintf(stderr, "%s\n", attentile_last_error());
  exit(EXIT_FAILURE);
}

/* All keys are equal, so each query averages the values that it sees; token t's value is t. */
static void fill_inputs(void) {
  for (int token = 0; token < TOKENS; ++token) {
    for (int feature = 0; feature < FEATURES; ++feature) {
      for (int head = 0; head < QUERY_HEADS; ++head) {
        q[token][head][feature] = sinf((float)(token + head * feature));
      }
      for (int head = 0; head < KEY_HEADS; ++head) {
        k[token][head][feature] = cosf((float)feature);
        v[token][head][feature] = (float)token;
      }
    }
  }
}

int main(void) {
  fill_inputs();
  attentile_attention_args args = {.size = sizeof args,
                                   .q = token_major(q, QUERY_HEADS),
                                   .k = token_major(k, KEY_HEADS),
                                   .v = token_major(v, KEY_HEADS),
                                   .causal = 1};

  /* The library describes the result, in q's memory order, and the caller allocates it. */
  check(attentile_attention_result(&args, &args.out));
  const int64_t* shape = args.out.shape;
  float* out = malloc((size_t)(shape[0] * shape[1] * shape[2]) * sizeof *out);
  if (out == NULL) return EXIT_FAILURE;
  args.out.data = out;

  const char* plan = NULL;
  check(attentile_attention_explain(&args, NULL, &plan));
  printf("%s", plan);

  /* On the CPU a NULL context would do; a workspace of one's own saves an allocation a call. */
  attentile_context context = {.size = sizeof context};
  check(attentile_attention_workspace(&args, &context, &context.workspace_bytes));
  context.workspace = malloc(context.workspace_bytes);
  check(attentile_attention(&args, &context));
  free(context.workspace);

  const float mean = out[(TOKENS - 1) * args.out.strides[1]];
  free(out);
  const float expected = (TOKENS - 1) / 2.0F;
  printf("the last query's output is %g, and the mean of its values is %g\n", mean, expected);
  return fabsf(mean - expected) < 1e-3F ? EXIT_SUCCESS : EXIT_FAILURE;
}
