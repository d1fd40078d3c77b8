"""GGUF files as the gguf package reads and writes them."""

import gguf


def value_of(file, key):
    return gguf.GGUFReader(file).fields[key].contents()


def rewritten(source, out, keys=(), tensors=()):
    """A copy by the gguf package. None removes a key or a tensor; a tensor is an array, or (bytes, type)."""
    reader, keys, tensors = gguf.GGUFReader(source), dict(keys), dict(tensors)
    writer = gguf.GGUFWriter(out, keys.pop("general.architecture", reader.fields["general.architecture"].contents()))
    for name, field in reader.fields.items():
        if name not in keys and not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in keys.items():
        if type(value) is int:  # llama.cpp takes counts only as unsigned.
            writer.add_uint32(name, value)
        elif value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in ({each.name: each.data for each in reader.tensors} | tensors).items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out
