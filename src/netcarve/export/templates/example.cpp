// Runs the model. Declare these two functions in your program. Call model_begin once, and model_run for each picture.

#include <math.h>
#include <stdint.h>

#include "model_data.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"
#include "tensorflow/lite/schema/schema_generated.h"

alignas(16) static uint8_t arena[MODEL_ARENA_BYTES];
static tflite::MicroInterpreter *interpreter;

// Returns where to write a picture's bytes, or null if the arena is too small.
// That place is part of the arena, so a picture takes no further RAM, and model_run overwrites it.
uint8_t *model_begin() {
  static tflite::MicroMutableOpResolver<MODEL_OPERATION_COUNT> resolver;
#define ADD_OPERATION(method) resolver.method();
  MODEL_OPERATIONS(ADD_OPERATION)
  static tflite::MicroInterpreter instance(tflite::GetModel(model_data), resolver, arena, sizeof arena);
  interpreter = &instance;
  return interpreter->AllocateTensors() == kTfLiteOk ? interpreter->input(0)->data.uint8 : nullptr;
}

{% if scores == "values" %}
// Fills in the picture's numbers. Returns 0, or -1 if the model failed.
{% elif scores == "tags" %}
// Fills in each tag's probability. Returns 0, or -1 if the model failed. A tag is given from 0.5 on.
{% for index, threshold in thresholds.items() %}
// For the tag at index {{ index }}, netcarve calibrate has set {{ threshold }} in place of that.
{% endfor %}
{% else %}
// Fills in each class's probability. Returns the picture's class, an index of model_labels, or -1 if the model failed.
{% endif %}
int model_run(float results[MODEL_OUTPUTS]) {
  TfLiteTensor *input = interpreter->input(0);
  for (size_t i = 0; i < input->bytes; i++) input->data.int8[i] = input->data.uint8[i] - 128;
  if (interpreter->Invoke() != kTfLiteOk) return -1;

  const int8_t *output = interpreter->output(0)->data.int8;
  for (int i = 0; i < MODEL_OUTPUTS; i++) {
    results[i] = MODEL_OUTPUT_SCALE * (output[i] - MODEL_OUTPUT_ZERO_POINT) / MODEL_TEMPERATURE;
  }
{% if scores == "values" %}
  return 0;
{% elif scores == "tags" %}
  for (int i = 0; i < MODEL_OUTPUTS; i++) results[i] = 1 / (1 + expf(-results[i]));
  return 0;
{% else %}
  int best = 0;
  for (int i = 1; i < MODEL_OUTPUTS; i++) {
    if (results[i] > results[best]) best = i;
  }
  const float highest = results[best];
  float sum = 0;
  for (int i = 0; i < MODEL_OUTPUTS; i++) sum += results[i] = expf(results[i] - highest);
  for (int i = 0; i < MODEL_OUTPUTS; i++) results[i] /= sum;
{% for index, threshold in thresholds.items() %}
  if (results[{{ index }}] >= {{ threshold }}f) best = {{ index }};  // as netcarve calibrate has set it
{% endfor %}
  return best;
{% endif %}
}
