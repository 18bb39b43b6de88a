"""python console_event.py PID EVENT: on Windows, press Ctrl-C (0) or Ctrl-Break (1) at its console.

Only a process that is attached to a console can send it an event.
"""

import ctypes
import signal
import sys

if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGBREAK:
        signal.signal(number, signal.SIG_IGN)
    kernel, (pid, event) = ctypes.windll.kernel32, map(int, sys.argv[1:])
    kernel.FreeConsole()
    if not (kernel.AttachConsole(pid) and kernel.GenerateConsoleCtrlEvent(event, 0)):
        raise ctypes.WinError()
