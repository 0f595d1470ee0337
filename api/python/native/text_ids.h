// The loops of embertier.hash_ids.
#ifndef EMBERTIER_API_PYTHON_NATIVE_TEXT_IDS_H_
#define EMBERTIER_API_PYTHON_NATIVE_TEXT_IDS_H_

#include <nanobind/nanobind.h>

namespace embertier::python {

void BindTextIds(nanobind::module_& module);

}  // namespace embertier::python

#endif  // EMBERTIER_API_PYTHON_NATIVE_TEXT_IDS_H_
