"""A script: prints which of some features LLVM gives a CPU. Its arguments: TRIPLE CPU FEATURE...

It runs in its own process because LLVM answers an unknown CPU with a warning, or by aborting.
llvmlite cannot list a CPU's features, but LLVM inlines a function only into one that has all of
that function's.
"""

import sys

if __name__ == "__main__":
    import llvmlite.binding as llvm

    triple, cpu, *features = sys.argv[1:]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu)
    lines = [f'target triple = "{triple}"']
    lines += [
        f'define internal void @{feature}(ptr %p) "target-cpu"="x86-64"'
        f' "target-features"="+{feature}" {{ store volatile i8 0, ptr %p ret void }}'
        for feature in features
    ]
    calls = " ".join(f"call void @{feature}(ptr %p)" for feature in features)
    module = llvm.parse_assembly(
        "\n".join([*lines, f"define void @f(ptr %p) {{ {calls} ret void }}"])
    )
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
    builder.getModulePassManager().run(module, builder)
    print(*set(features) - {function.name for function in module.functions})
    machine.emit_object(llvm.parse_assembly(lines[0] + "define void @f() { ret void }"))
