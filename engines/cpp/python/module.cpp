// weightcast.engines._engine: functions over a handle. engines/native.py is its only caller, and holds the lock that
// keeps two threads off one handle.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <memory>

#include "cpu/kernels.h"
#include "weightcast/engine.h"

namespace weightcast {
namespace {

constexpr char kCapsuleName[] = "weightcast.Engine";

// Thrown once a Python exception has been set.
struct PythonError {};

class WithoutGil {
 public:
  ~WithoutGil() { PyEval_RestoreThread(state_); }

  // Lets Ctrl-C through during a long call.
  void check_signals() {
    PyEval_RestoreThread(state_);
    const bool interrupted = PyErr_CheckSignals() < 0;
    state_ = PyEval_SaveThread();
    if (interrupted) throw PythonError();
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

int to_engine(PyObject* capsule, void* out) {
  return (*static_cast<void**>(out) = PyCapsule_GetPointer(capsule, kCapsuleName)) != nullptr;
}

template <class... Outputs>
void parse(PyObject* args, const char* format, Outputs... outputs) {
  if (!PyArg_ParseTuple(args, format, outputs...)) throw PythonError();
}

PyObject* to_bytes(const std::vector<int>& ids) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(ids.data()), Py_ssize_t(ids.size() * sizeof(int)));
}

// A message can quote a damaged file, so it need not be UTF-8.
PyObject* to_text(std::string_view text) {
  return PyUnicode_DecodeUTF8(text.data(), Py_ssize_t(text.size()), "replace");
}

PyObject* open(PyObject* args) {
  const char *path, *kernels;
  Py_ssize_t threads, context;
  parse(args, "ynns", &path, &threads, &context, &kernels);
  std::unique_ptr<Engine> engine;
  {
    const WithoutGil released;
    engine = std::make_unique<Engine>(path, EngineOptions{size_t(threads), size_t(context), kernels});
  }
  PyObject* capsule = PyCapsule_New(engine.get(), kCapsuleName, [](PyObject* self) {
    delete static_cast<Engine*>(PyCapsule_GetPointer(self, kCapsuleName));
  });
  if (capsule) engine.release();
  return capsule;
}

PyObject* describe(PyObject* args) {
  Engine* engine;
  parse(args, "O&", to_engine, &engine);
  return Py_BuildValue("nnNN", Py_ssize_t(engine->session.vocab_size()), Py_ssize_t(engine->session.context()),
                       to_bytes(engine->tokenizer.stop_ids()), to_text(engine->tokenizer.caveat()));
}

PyObject* feed(PyObject* args) {
  Engine* engine;
  const char* packed;
  Py_ssize_t size;
  int all;
  parse(args, "O&y#p", to_engine, &engine, &packed, &size, &all);
  const std::span ids(reinterpret_cast<const int*>(packed), size_t(size) / sizeof(int));
  const size_t bytes = (all ? ids.size() : 1) * engine->session.vocab_size() * sizeof(float);
  std::unique_ptr<PyObject, decltype(&Py_DecRef)> result(PyByteArray_FromStringAndSize(nullptr, Py_ssize_t(bytes)),
                                                         Py_DecRef);
  if (!result) throw PythonError();
  char* out = PyByteArray_AsString(result.get());
  WithoutGil released;  // destroyed before `result`, which needs the GIL to be dropped
  engine->session.feed(ids, all ? Session::Logits::kAll : Session::Logits::kLast, [&](std::span<const float> rows) {
    out = std::copy_n(reinterpret_cast<const char*>(rows.data()), rows.size_bytes(), out);
    released.check_signals();
  });
  return result.release();
}

PyObject* truncate(PyObject* args) {
  Engine* engine;
  Py_ssize_t size;
  parse(args, "O&n", to_engine, &engine, &size);
  engine->session.truncate(size_t(size));
  Py_RETURN_NONE;
}

PyObject* cache_bytes(PyObject* args) {
  Engine* engine;
  parse(args, "O&", to_engine, &engine);
  return PyLong_FromSize_t(engine->session.cache_bytes());
}

PyObject* encode(PyObject* args) {
  Engine* engine;
  const char* text;
  Py_ssize_t size;
  int plain_prompt;
  parse(args, "O&y#p", to_engine, &engine, &text, &size, &plain_prompt);
  return to_bytes(engine->tokenizer.encode({text, size_t(size)}, plain_prompt));
}

PyObject* token_bytes(PyObject* args) {
  Engine* engine;
  int id;
  parse(args, "O&i", to_engine, &engine, &id);
  const std::string& bytes = engine->tokenizer.bytes(id);
  return PyBytes_FromStringAndSize(bytes.data(), Py_ssize_t(bytes.size()));
}

PyObject* kernels(PyObject*) {
  std::string names;
  for (const Kernels* each : supported_kernels()) names.append(each->name).append(" ");
  return to_text(names);
}

// An Error becomes ValueError. No C++ exception may reach the interpreter.
template <PyObject* (*Function)(PyObject*)>
PyObject* guarded(PyObject*, PyObject* args) {
  try {
    return Function(args);
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyObject* message = to_text(error.what());
    PyErr_SetObject(dynamic_cast<const Error*>(&error) ? PyExc_ValueError : PyExc_RuntimeError, message);
    Py_XDECREF(message);
  }
  return nullptr;
}

PyMethodDef methods[] = {
    {"open", guarded<open>, METH_VARARGS, "open(path, threads, context, kernels) -> handle"},
    {"describe", guarded<describe>, METH_VARARGS, "describe(handle) -> vocab_size, context, int32 stop ids, caveat"},
    {"feed", guarded<feed>, METH_VARARGS, "feed(handle, int32 ids, all_logits) -> float32 logits"},
    {"truncate", guarded<truncate>, METH_VARARGS, "truncate(handle, size)"},
    {"cache_bytes", guarded<cache_bytes>, METH_VARARGS, "cache_bytes(handle) -> int"},
    {"encode", guarded<encode>, METH_VARARGS, "encode(handle, utf8, plain_prompt) -> int32 ids"},
    {"token_bytes", guarded<token_bytes>, METH_VARARGS, "token_bytes(handle, id) -> bytes"},
    {"kernels", guarded<kernels>, METH_NOARGS, "kernels() -> names between spaces, fastest first"},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_engine", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace weightcast

PyMODINIT_FUNC PyInit__engine() { return PyModule_Create(&weightcast::definition); }
