/* The bytes of model.tflite, and the names of its outputs. Written by netcarve. */

#include "model_data.h"

const char *const model_labels[MODEL_OUTPUTS] = {
{% for name in names %}
    {{ name }},
{% endfor %}
};

_Alignas(16) const unsigned char model_data[MODEL_BYTES] = {
{% for row in rows %}
    {{ row }}
{% endfor %}
};
