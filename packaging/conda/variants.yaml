# conda-forge has torchvision for this PyTorch and this Python.
pytorch: ["2.13"]
python: ["3.12"]
cxx_compiler: [gxx]
cxx_compiler_version: ["15"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
