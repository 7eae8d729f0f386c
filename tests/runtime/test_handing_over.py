"""The CMake package and the Java class beside model.so."""

import shutil
import subprocess

import numpy as np
import pytest
from models import Builder
from support.building import make_with

from tunefleet import InputError

pytestmark = pytest.mark.slow

PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(app C)
find_package(tunefleet REQUIRED PATHS ../plain)
find_package(my_net REQUIRED PATHS ../named)
add_executable(app app.c)
target_link_libraries(app PRIVATE tunefleet::model)
add_library(second OBJECT second.c)
target_link_libraries(second PRIVATE my_net::model)
target_link_libraries(app PRIVATE second $<LINK_ONLY:my_net::model>)
set_target_properties(app PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
install(TARGETS app)
install(IMPORTED_RUNTIME_ARTIFACTS tunefleet::model my_net::model LIBRARY DESTINATION lib)
"""
CALLING = """
#include <stdio.h>
#include "model.h"
int FUNCTION(void) {
    float x[2] = {1, -2}, y[2];
    if (PREFIX_run((const void *[]){x}, (void *[]){y})) return 1;
    printf("%g %g ", y[0], y[1]);
    return NEXT;
}
"""
MAIN = """
import java.nio.*;
import java.util.Arrays;
import tunefleet.MyNetModel;

public class Main {
    static void refused(Runnable action) {
        try { action.run(); }
        catch (RuntimeException error) { System.out.println(error.getMessage()); }
    }

    public static void main(String[] arguments) {
        MyNetModel model = new MyNetModel(1);
        refused(() -> model.newInput(0));
        refused(() -> model.setShape(0, 9, 2));
        for (int rows : new int[] {3, 1}) {
            model.setShape(0, rows, 2);
            ByteBuffer input = model.newInput(0);
            input.asFloatBuffer().put(new float[] {0, 5, 0, 0, 7, 0}, 0, 2 * rows);
            ByteBuffer[] outputs = model.run(input);
            float[] doubled = new float[outputs[0].asFloatBuffer().remaining()];
            outputs[0].asFloatBuffer().get(doubled);
            System.out.print(Arrays.toString(doubled));
            System.out.println(Arrays.toString(model.outputShape(1)) + outputs[1].limit());
        }
        refused(() -> model.run(ByteBuffer.allocateDirect(4)));
        refused(() -> model.run(ByteBuffer.allocate(8)));
        model.reset();
        model.seed(1);
        model.close();
        refused(model::reset);
    }
}
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.needs("cc", "cmake")
def test_a_cmake_project_links_two_models_and_installs_them(executor, tmp_path):
    (project := tmp_path / "project").mkdir()
    for folder, name, op in (("plain", "tunefleet", "Relu"), ("named", "my_net", "Neg")):
        m = Builder()
        model = m.save(tmp_path / "m.onnx", m.op(op, m.input(2)))
        make_with(executor, model, tmp_path / folder, name=name)
    (project / "CMakeLists.txt").write_text(PROJECT)
    first = CALLING.replace("FUNCTION", "main").replace("PREFIX", "tunefleet")
    (project / "app.c").write_text("int second(void);" + first.replace("NEXT", "second()"))
    second = CALLING.replace("FUNCTION", "second").replace("PREFIX", "my_net")
    (project / "second.c").write_text(second.replace("NEXT", "0"))
    for step in (
        ["-B", "build"],
        ["--build", "build"],
        ["--install", "build", "--prefix", "../to"],
    ):
        run("cmake", *step, cwd=project)
    for folder in ("project", "plain", "named"):
        shutil.rmtree(tmp_path / folder)
    assert run(tmp_path / "to/bin/app") == "1 0 -1 2 "


@pytest.mark.needs("java")
def test_java_runs_any_size_and_is_told_of_mistakes(executor, tmp_path):
    m, out = Builder(), tmp_path / "out"
    x = m.input("rows", 2, name="x*/\\u000a é")
    model = m.save(tmp_path / "m.onnx", m.op("Mul", x, np.float32(2)), m.op("NonZero", x))
    make_with(executor, model, out, shapes={"": "1..8x2"}, name="my_net")
    shutil.copy(out / "model.so", tmp_path / "libmy_net.so")
    (tmp_path / "Main.java").write_text(MAIN)
    run("javac", "-d", ".", "Main.java", out / "MyNetModel.java", cwd=tmp_path)
    said = run("java", "-Xcheck:jni", "-Djava.library.path=.", "Main", cwd=tmp_path).splitlines()
    assert "8" in said.pop(1)
    assert said == [
        "call setShape for input 0",
        "[0.0, 10.0, 0.0, 0.0, 14.0, 0.0][2, 2]32",
        "[0.0, 10.0][2, 1]16",
        *["input 0 needs a direct buffer of 8 bytes"] * 2,
        "the model is closed",
    ]


def test_a_users_own_class_is_not_replaced(executor, one_product, tmp_path):
    (tmp_path / "Model.java").write_text("class Model {}")
    with pytest.raises(InputError, match=r"holds Model\.java"):
        make_with(executor, one_product, tmp_path)
