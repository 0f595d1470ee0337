#ifndef EMBERTIER_API_PYTHON_NATIVE_COLLECTION_H_
#define EMBERTIER_API_PYTHON_NATIVE_COLLECTION_H_

#include <nanobind/nanobind.h>

#include "api/python/native/handle.h"

namespace embertier::python {

// The methods that only a collection has.
void BindCollection(nanobind::class_<CollectionHandle>& collection);

}  // namespace embertier::python

#endif  // EMBERTIER_API_PYTHON_NATIVE_COLLECTION_H_
