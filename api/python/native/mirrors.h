// Lets embertier/_urls.py keep a local folder in step with a URL.
#ifndef EMBERTIER_API_PYTHON_NATIVE_MIRRORS_H_
#define EMBERTIER_API_PYTHON_NATIVE_MIRRORS_H_

#include <nanobind/nanobind.h>

namespace embertier::python {

void BindMirrors(nanobind::module_& module);

}  // namespace embertier::python

#endif  // EMBERTIER_API_PYTHON_NATIVE_MIRRORS_H_
