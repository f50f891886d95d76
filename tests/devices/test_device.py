import asyncio
import threading

import pytest

from devplace.devices import CPU, Device, DeviceOption, cpu_scope, current_device, device_scope, tensorflow_name
from devplace.errors import DeviceError, UsageError


@pytest.mark.parametrize(
    ("text", "device", "spelt"),
    [
        ("cpu", Device("cpu"), "cpu"),
        ("cuda", Device("cuda"), "cuda:0"),
        (" GPU:2 ", Device("cuda", 2), "cuda:2"),
        ("hip:1@worker 3", Device("hip", 1, "worker 3"), "hip:1@worker 3"),
        ("IDEEP", Device("ideep"), "ideep"),
        ("webgpu", Device("webgpu"), "webgpu"),
        ("/cpu:*", Device("cpu"), "cpu"),
        ("/job:ps/task:1/device:GPU:3", Device("cuda", 3, "/job:ps/task:1"), "cuda:3@/job:ps/task:1"),
    ],
)
def test_spellings(text, device, spelt):
    assert Device.parse(text) == device == Device.parse(spelt)
    assert str(device) == spelt


@pytest.mark.parametrize(
    ("text", "hint"),
    [("cdua:0", "Did you mean 'cuda'"), ("cuda:-1", "such as"), ("", "such as"), (0, "such as"), ("cpu:1", "one cpu")],
)
def test_a_bad_name_is_a_wrong_call(text, hint):
    with pytest.raises(UsageError, match=hint) as caught:
        Device.parse(text)
    assert isinstance(caught.value, DeviceError)


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("cpu", DeviceOption(0)),
        ("cuda:0", DeviceOption(1, 0)),
        ("mkldnn", DeviceOption(2)),
        ("ideep", DeviceOption(5)),
        ("hip:3@far", DeviceOption(6, 3, node_name="far")),
        ("type42", DeviceOption(42)),
    ],
)
def test_caffe2_options_convert_both_ways(text, option):
    assert Device.parse(text).to_option() == option
    assert str(Device.from_option(option)) == text


def test_old_and_partial_options():
    assert Device.parse("hip:2").to_option(legacy=True) == DeviceOption(6, hip_gpu_id=2)
    assert Device.from_option(DeviceOption(6, 0, hip_gpu_id=2)) == Device("hip", 2)
    assert Device.from_option(None) == Device.from_option(DeviceOption(device_id=3, random_seed=1)) == CPU


def test_a_device_that_caffe2_lacks_has_no_option():
    with pytest.raises(DeviceError, match="convert --device webgpu"):
        Device.parse("webgpu").to_option()


def test_tensorflow_names():
    assert tensorflow_name(None) == tensorflow_name(DeviceOption(random_seed=3)) == ""
    assert tensorflow_name(DeviceOption(0)) == tensorflow_name(Device("mkldnn")) == "/cpu:*"
    assert tensorflow_name(DeviceOption(1, 1)) == "/gpu:1"
    assert Device.from_tensorflow("") is None
    assert tensorflow_name(Device.from_tensorflow("/job:w/gpu:1")) == "/job:w/gpu:1"
    with pytest.raises(DeviceError, match="no name for the device opengl"):
        tensorflow_name(DeviceOption(3))
    with pytest.raises(DeviceError, match="not a TensorFlow device"):
        Device.from_tensorflow("cuda:0")


def test_scopes_nest_keep_their_node_and_unwind_on_errors():
    with device_scope("cuda:1@far"):
        with pytest.raises(KeyError), cpu_scope():  # noqa: PT012
            assert current_device() == Device("cpu", node="far")
            raise KeyError
        assert current_device() == Device("cuda", 1, "far")
    assert current_device() is None


def test_each_thread_has_its_own_scope():
    everyone_inside, seen = threading.Barrier(4), {}

    def work(index):
        with device_scope(f"cuda:{index}"):
            everyone_inside.wait()
            seen[index] = current_device().index
            everyone_inside.wait()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {index: index for index in range(4)}


def test_each_task_has_its_own_scope():
    async def work(index):
        with device_scope(f"cuda:{index}"):
            await asyncio.sleep(0)
            return current_device().index

    async def both():
        return await asyncio.gather(work(0), work(1))

    assert asyncio.run(both()) == [0, 1]
