# The format of an arena. pyfactor/julia/_wire.py writes it.

const REPLY_BYTES = 32768
const MOST_WARNINGS = 8

const ELEMENT_TYPES = Dict{String,DataType}(
    "float32" => Float32,
    "float64" => Float64,
    "complex64" => ComplexF32,
    "complex128" => ComplexF64,
    "int32" => Int32,
    "int64" => Int64,
    "bool" => Bool,
)

"A batch of column-major arrays, one after another."
struct Stack
    address::Ptr{UInt8}
    type::DataType
    size::Vector{Int}
end

function decode(io::IO)
    tag = Char(read(io, UInt8))
    tag == 'n' && return nothing
    tag == 'b' && return read(io, Bool)
    tag == 'i' && return read(io, Int64)
    tag == 'f' && return read(io, Float64)
    tag == 'c' && return complex(read(io, Float64), read(io, Float64))
    tag == 's' && return String(read(io, read(io, Int64)))
    tag == 'l' && return Any[decode(io) for _ in 1:read(io, Int64)]
    return error("the request holds the unknown tag $(repr(tag))")
end

function read_request(arena::Ptr{UInt8})
    bytes, data = unsafe_load(Ptr{Int64}(arena), 1), arena + unsafe_load(Ptr{Int64}(arena), 2)
    io = IOBuffer(unsafe_wrap(Array, arena + REPLY_BYTES, bytes))
    operation, parameters = decode(io)::Vector{Any}
    count, inputs, outputs = decode(io)::Vector{Any}
    return operation::String, parameters, count::Int, stacks(inputs, data), stacks(outputs, data)
end

function stacks(entries::Vector{Any}, data::Ptr{UInt8})
    stack(::Nothing) = nothing
    stack((offset, type, size)) = Stack(data + offset::Int, ELEMENT_TYPES[type], size)
    return Any[stack(entry) for entry in entries]
end

"One item of each stack. The arrays point into the arena, so they must not outlive the call."
function arrays_of(stacks::Vector{Any}, item::Int)
    return Any[isnothing(s) ? nothing : wrap(s.type, s.address, Tuple(s.size), item) for s in stacks]
end

function wrap(::Type{T}, address::Ptr{UInt8}, size::Dims, item::Int) where {T}
    return unsafe_wrap(Array, Ptr{T}(address) + (item - 1) * prod(size) * sizeof(T), size)
end

"The error, the number of warnings, and the line, file and text of each. The limits make it fit."
function write_reply(arena::Ptr{UInt8}, failure::String, warnings::Vector{Heard})
    io = IOBuffer()
    write_text(io, failure, REPLY_BYTES ÷ 2)
    write(io, Int64(length(warnings)))
    for warning in warnings
        write(io, Int64(warning.line))
        write_text(io, warning.file, 500)
        write_text(io, warning.text, 1500)
    end
    reply = take!(io)
    return GC.@preserve reply unsafe_copyto!(arena, pointer(reply), length(reply))
end

function write_text(io::IO, text::String, limit::Int)
    bytes = first(codeunits(text), limit)
    return write(io, Int64(length(bytes)), bytes)
end
