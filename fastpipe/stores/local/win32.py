"""What Windows knows of a file, and `os` does not tell."""

import sys

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from collections.abc import Iterator
    from contextlib import contextmanager, nullcontext, suppress
    from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

    _READ_DATA, _READ_ATTRIBUTES = 1, 0x80
    _SHARE_ALL, _SHARE_ALL_BUT_WRITING = 7, 5
    _OPEN_EXISTING, _FOLDERS_TOO, _BASIC_INFO, _SHARING_VIOLATION = 3, 0x2000000, 0, 32

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
    _kernel.CreateFileW.restype = ctypes.c_ssize_t
    _kernel.GetFileInformationByHandleEx.argtypes = HANDLE, ctypes.c_int, LPVOID, DWORD
    _kernel.CloseHandle.argtypes = (HANDLE,)

    def change_time(file: str | int) -> int:
        """NTFS's counterpart of ctime, for a path or a descriptor. 0 where there is none."""
        info = (ctypes.c_int64 * 5)()  # created, read, written, changed, attributes
        with (
            suppress(OSError),
            nullcontext(msvcrt.get_osfhandle(file))
            if isinstance(file, int)
            else _opened(file, _READ_ATTRIBUTES, _SHARE_ALL) as handle,
        ):
            _kernel.GetFileInformationByHandleEx(handle, _BASIC_INFO, info, ctypes.sizeof(info))
        return int(info[3])

    def is_open_for_writing(path: str) -> bool:
        try:
            with _opened(path, _READ_DATA, _SHARE_ALL_BUT_WRITING):
                return False
        except OSError as error:
            return error.winerror == _SHARING_VIOLATION

    @contextmanager
    def _opened(path: str, access: int, sharing: int) -> Iterator[int]:
        handle = _kernel.CreateFileW(path, access, sharing, None, _OPEN_EXISTING, _FOLDERS_TOO, 0)
        if handle == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        try:
            yield handle
        finally:
            _kernel.CloseHandle(handle)
