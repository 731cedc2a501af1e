"""`python -m lockstep_torch` prints the folder to put in CMAKE_PREFIX_PATH."""

from lockstep_torch import PREFIX

print(PREFIX)
