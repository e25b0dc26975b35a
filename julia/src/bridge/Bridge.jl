"""
Serves the Python library pyfactor. Both of its transports end in `handle`.

A call is one block of memory, the arena: room for the reply, then the request, then the arrays.
Nothing is remembered from a call for its pullback, so nothing can leak.
"""
module Bridge

using Base.CoreLogging: CoreLogging, AbstractLogger
using LinearAlgebra: Diagonal
using Mmap: mmap
using Random: Random
using ..PyFactor: PyFactor, Options, Kind, Truncation, QR, SVD, Eigh, Eig, Split, Subspace
using ..PyFactor: notrunc, truncrank, trunctol, truncerror

include("logging.jl")
include("wire.jl")
include("factorizations.jl")
include("projects.jl")
include("gradients.jl")
include("chainrules.jl")
include("advice.jl")
include("functions.jl")

const OPERATIONS = Dict{String,Function}(
    "factor" => factor_operation,
    "factor_pullback" => factor_pullback_operation,
    "function" => function_operation,
    "function_pullback" => function_pullback_operation,
)

"Carry out the request in the arena, and leave there its error and its warnings."
function handle(arena::Ptr{UInt8})::Cvoid
    listener = Listener()
    failure = CoreLogging.with_logger(() -> carry_out(arena), listener)
    write_reply(arena, failure, finish!(listener))
    return nothing
end

"Returns the text of the error, which is empty if there is none."
function carry_out(arena::Ptr{UInt8})::String
    return try
        operation, parameters, count, inputs, outputs = read_request(arena)
        run_one = OPERATIONS[operation](parameters...)
        for item in 1:count
            Base.invokelatest(run_one, arrays_of(inputs, item), arrays_of(outputs, item))
        end
        ""
    catch failure
        # The frames may name functions that were defined during this call.
        Base.invokelatest(describe, failure, catch_backtrace())
    end
end

"The message of an exception, and where it was thrown unless that is in this module."
function describe(@nospecialize(failure), backtrace)
    try
        frames = stacktrace(backtrace)
        ours = findfirst(frame -> startswith(string(frame.file), @__DIR__), frames)
        places = first(frames, min(something(ours, length(frames) + 1) - 1, 12))
        message = sprint(showerror, failure; context = :limit => true)
        return join([isempty(message) ? string(typeof(failure)) : message; places], "\n  in ")
    catch
        return "an exception of type $(typeof(failure)), which could not be shown"
    end
end

"The address of `handle` as a C function, for a caller in this process."
entry_point() = UInt(@cfunction(handle, Cvoid, (Ptr{UInt8},)))

"Be a worker: for each size that arrives, handle the arena in `memory` and answer with one byte."
function serve(requests::Int, replies::Int, memory::Int)
    incoming, outgoing, file = fdio(requests), fdio(replies), fdio(memory)
    arena = UInt8[]
    while !eof(incoming)
        bytes = read(incoming, Int64)
        if bytes != length(arena)
            arena = mmap(file, Vector{UInt8}, bytes, 0; grow = false)
        end
        GC.@preserve arena handle(pointer(arena))
        write(outgoing, 0x00)
        flush(outgoing)
    end
end

include("precompile.jl")

end
