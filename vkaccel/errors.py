"""Every error that vkaccel raises on purpose."""


class Error(Exception):
    """The base of all vkaccel errors."""


class InvalidGraphError(Error):
    """The model breaks its specification."""


class TypeMismatchError(InvalidGraphError):
    """An operand or an output has the wrong type, which no sizes would change."""


class UnsupportedError(Error):
    """The model is valid, but beyond this version of vkaccel or this device."""


class UnsupportedSizesError(UnsupportedError):
    """The model cannot run at these sizes, and may run at others."""


class TooLargeError(UnsupportedSizesError):
    """The model is past a limit at these sizes, and may run at smaller ones."""


class InputError(Error):
    """A call's arguments are wrong."""


class DeviceError(Error):
    """Vulkan failed."""


class NoDeviceError(DeviceError):
    """There is no Vulkan loader, no driver, or no device that matches."""


class OutOfMemoryError(DeviceError):
    """The device or its driver ran out of memory. The Device stays usable."""


class DeviceLostError(DeviceError):
    """The device crashed or was reset. Everything made on it is unusable: open a new Device."""
