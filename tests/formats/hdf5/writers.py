"""Small files in the layouts of the robot projects. A value says which episode and row it is."""

import io
import json

import h5py
import numpy as np

LENGTHS = (9, 12, 7, 15, 8, 10, 9, 11, 8, 13, 7, 14)  # over ten, so that the order is tested


def rows(episode, length, *shape, dtype="f4"):
    numbers = 1000 * episode + np.arange(length)
    return (numbers.reshape(-1, *[1] * len(shape)) + np.zeros(shape, int)).astype(dtype)


def frames(episode, length, size=24):
    return np.random.default_rng(episode).integers(0, 4, (length, size, size, 3), "u1")


def jpegs(episode, length):
    from PIL import Image

    def encode(frame):
        with io.BytesIO() as stream:
            Image.fromarray(frame * (10 + 20 * episode)).save(stream, "JPEG")
            return stream.getvalue()

    return list(map(encode, frames(episode, length)))


def padded(items):
    return np.array(items).view("u1").reshape(len(items), -1)


def robomimic(path, lengths=LENGTHS, **storage):
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["total"] = sum(lengths)
        data.attrs["problem_info"] = json.dumps({"language_instruction": "öffne die Tür"})
        for number, length in enumerate(lengths):
            demo = data.create_group(f"demo_{number}")
            demo.attrs.update(num_samples=length, success=number % 3 > 0)
            demo["actions"], demo["dones"] = rows(number, length, 7), np.zeros(length, "u1")
            demo.create_dataset("obs/agentview_image", data=frames(number, length), **storage)
            demo.create_dataset("obs/eef_pos", data=rows(number, length, 3, dtype="f8"), **storage)
        names = np.array([f"demo_{number}" for number in range(len(lengths))], "S")
        file["mask/valid"], file["mask/train"] = names[1::3][::-1], np.delete(names, np.s_[1::3])
    return path


def maniskill(path):
    with h5py.File(path, "w") as file:
        for number, length in enumerate(LENGTHS):
            episode = file.create_group(f"traj_{number}")
            episode["actions"], episode["success"] = rows(number, length, 7), np.ones(length, bool)
            episode["env_states/actors/cube"] = rows(number, length + 1, 13)
            episode.create_dataset(
                "obs/rgb", data=frames(number, length + 1), chunks=(4, 12, 12, 1), compression=1
            )
    return path


def aloha(folder, compress):
    folder.mkdir()
    for number, length in enumerate(LENGTHS):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs.update(sim=False, compress=compress)
            file["action"] = file["observations/qpos"] = rows(number, length, 14)
            images = padded(jpegs(number, length)) if compress else frames(number, length)
            for camera in ("cam_high", "cam_low"):
                name = f"observations/images/{camera}"
                file.create_dataset(name, data=images, chunks=(1, *images.shape[1:]))
            if compress:
                file["compress_len"] = np.full((2, length), images.shape[1], "f4")
    return folder


def robotwin(folder):
    folder.mkdir()
    for number, length in enumerate(LENGTHS):
        with h5py.File(folder / f"episode{number}.hdf5", "w") as file:
            file["joint_action/vector"] = rows(number, length, 14)
            file["observation/head_camera/rgb"] = np.array(jpegs(number, length))
            file["instructions"] = json.dumps(["stack the bowls"])
    return folder
