"""The only code that calls Vulkan.

Each object here destroys its Vulkan handles when the last reference to it goes, and holds the Context until then.
A Submission holds what its commands use. So nothing is destroyed early, whatever the order in which users close things.
"""
