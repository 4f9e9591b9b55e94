/* An int8 image model for LiteRT for Microcontrollers, written by netcarve. example.cpp shows its use. */

#ifndef MODEL_DATA_H
#define MODEL_DATA_H

#define MODEL_FORMAT {{ format }}
#define MODEL_BYTES {{ size }}

/* The least tensor arena on a 64-bit computer, with the reference kernels. A 32-bit processor needs less for its
   pointers, and optimised kernels add scratch space. arena_used_bytes() gives the figure of your build. */
#define MODEL_ARENA_BYTES {{ arena_bytes }}

/* The input is rows of pixels, each {{ {1: "gray", 3: "red, green and blue"}.get(input.shape[3], "with its channels") }}. A value is the pixel's byte less 128.
   To get this size, {{ {"crop": "crop the middle of the picture, and scale that", "pad": "scale the picture to fit, and pad it with black"}.get(resize, "stretch the whole picture") }}. Average the pixels that merge. */
#define MODEL_HEIGHT {{ input.shape[1] }}
#define MODEL_WIDTH {{ input.shape[2] }}
#define MODEL_CHANNELS {{ input.shape[3] }}

/* A score is MODEL_OUTPUT_SCALE * (output - MODEL_OUTPUT_ZERO_POINT). */
#define MODEL_OUTPUTS {{ names | length }}
#define MODEL_OUTPUT_SCALE {{ "%.9e" | format(output.scale) }}f
#define MODEL_OUTPUT_ZERO_POINT ({{ output.zero_point }})
#define MODEL_TEMPERATURE {{ temperature }}f

/* The operations, as methods of a MicroMutableOpResolver: {{ operations | join(", ") }}. */
#define MODEL_OPERATION_COUNT {{ methods | length }}
#define MODEL_OPERATIONS(X){% for method in methods %} X(Add{{ method }}){% endfor %}


#ifdef __cplusplus
extern "C" {
#endif

extern const unsigned char model_data[MODEL_BYTES];
extern const char *const model_labels[MODEL_OUTPUTS]; /* in UTF-8 */

#ifdef __cplusplus
}
#endif

#endif
