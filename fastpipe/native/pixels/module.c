/* The Python module, and the buffers that its functions are given. */
#include "pixels.h"

/* Gets the buffers of the first `count` arguments, or else none, and gives whether it did. */
bool take_buffers(PyObject *arguments, const int *flags, int count, Py_buffer *given) {
    for (int taken = 0; taken < count; taken++) {
        PyObject *object = PyTuple_GetItem(arguments, taken);
        if (!object || PyObject_GetBuffer(object, &given[taken], flags[taken])) {
            while (taken--) PyBuffer_Release(&given[taken]);
            return false;
        }
    }
    return true;
}

PyObject *release_buffers(Py_buffer *given, int count, bool fits, bool has_memory) {
    while (count--) PyBuffer_Release(&given[count]);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the arrays do not fit each other");
    return has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyMethodDef methods[] = {
    {"transform", transform, METH_VARARGS, NULL},
    {"resize", resize, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_pixels", .m_methods = methods};

PyMODINIT_FUNC PyInit__pixels(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
